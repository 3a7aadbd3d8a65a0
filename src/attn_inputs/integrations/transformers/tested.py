"""The model types that the tests compare with transformers' own output, past their windows.

It is for looking a model up before downloading it. `PackedModel` checks each model for itself.
"""

_TYPES = """
    afmoe apertus arcee aria_text axk1 bamba bart bert bert-generation biogpt bitnet blenderbot
    blenderbot-small camembert cohere cohere2 cohere2_moe cohere_compass_text ctrl cwm
    data2vec-text dbrx deepseek_v2 deepseek_v3 distilbert dots1 electra emu3 ernie ernie4_5
    ernie4_5_moe exaone4 exaone_moe falcon_h1 flex_olmo fuyu gemma gemma2 gemma3 gemma3_text
    gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm glm4 glm4_moe
    glm4_moe_lite got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neox gpt_oss granite granite_swa
    granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hunyuan_v1_dense
    hunyuan_v1_moe hy_v3 hyperclovax jais2 jetmoe kimi_linear laguna lfm2 lfm2_moe llama
    longcat_flash marian mbart mellum mimo_v2_flash minicpm3 minimax_m2 minimax_m3_vl_text
    ministral ministral3 mistral mixtral mllama modernbert modernbert-decoder nanochat nemotron
    nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt pegasus persimmon phi phi3 phi4_multimodal
    phimoe plbart qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text
    qwen3_moe qwen3_next roberta roberta-prelayernorm roc_bert seed_oss smollm3 solar_open
    stablelm starcoder2 vaultgemma whisper xlm-roberta xlm-roberta-xl xmod youtu zamba2
"""
TESTED_MODEL_TYPES = frozenset(_TYPES.split())
