"""Several ranks on `torch.distributed`: the same step on each, or one bucket for all."""

from attn_inputs.distributed.channel import RankError
from attn_inputs.distributed.data_parallel import DataParallelRunner
from attn_inputs.distributed.mirror import MirroredBuilder

__all__ = ["DataParallelRunner", "MirroredBuilder", "RankError"]
