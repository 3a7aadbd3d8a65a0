"""Operations around attention: cache writes and MoE routing metadata."""
