"""The results of `make sweep`, which tests every architecture. The names are the folders of `transformers.models`."""

# In these, attention masks and resets of the gated delta rule keep packed samples apart.
_BY_MASKS = """
    afmoe apertus apertus1p5 arcee aria axk1 beam bitnet cohere cohere2 cohere2_moe cwm deepseek_v2 deepseek_v3
    diffllama dory dots1 ergo ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe flex_olmo flint gemma gemma2 gemma3
    gemma3n gemma4 gemma4_unified glm glm4 glm4_moe glm4_moe_lite gpt_neox gpt_oss granite granite_swa granitemoe
    granitemoe_swa granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax internlm3 iquestcoder jais2
    jetmoe kolibri1 laguna lara_mini llama longcat_flash mellum mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 ministral
    ministral3 mistral mixtral modernbert_decoder moshi nanochat olmo olmo2 olmo3 olmo_hybrid olmoe param2moe persimmon
    phi phi3 phi4_multimodal phimoe qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next sarvam_mla sarvam_moe
    seed_oss smollm3 solar_open starcoder2 vaultgemma youtu
"""
# These also mix tokens in other ways, or cannot be seen to use the sample boundaries. Their batches are unpacked.
_BY_UNPACKING = """
    axk2 bamba bart bert bert_generation big_bird bigbird_pegasus biogpt blenderbot blenderbot_small bloom camembert
    codegen ctrl data2vec deepseek_v32 deepseek_v4 doge electra emu3 ernie falcon falcon_h1 falcon_mamba git glm_moe_dsa
    gpt2 gpt_bigcode gpt_neo gpt_neox_japanese gptj granitemoehybrid hrm_text hy_v4 inkling inkling2 inkling2_loop jamba
    kimi_linear lfm2 lfm2_moe lfm3 llama4 mamba mamba2 marian mbart megatron_bert minimax minimax_m3_vl mllama mpt mvp
    nemotron nemotron_h openai opt pegasus plbart qwen4 qwen4_exp qwen4_moe recurrent_gemma rembert roberta
    roberta_prelayernorm roc_bert roformer rwkv stablelm trocr whisper xglm xlm xlm_roberta xlm_roberta_xl xlnet xlstm
    xmod zamba zamba2 zaya
"""

PACK_BY_MASKS = frozenset(_BY_MASKS.split())
# Every tested architecture. Each gets the patches whose checks it passes on the installed release.
PROVED = PACK_BY_MASKS.union(_BY_UNPACKING.split())
# Right padding changes their results, so even unpacking does not help.
READ_THEIR_PADDING = frozenset({"cpmant", "prophetnet"})
# Without position ids, these use a token's column as its position, so left padding changes their results.
COUNT_LEFT_PADDING = frozenset(
    """
    bert bert_generation big_bird biogpt ctrl dory electra ernie git gpt2 gpt_bigcode gpt_neo hunyuan_v1_dense
    hunyuan_v1_moe megatron_bert ministral3 mistral4 openai reformer rembert roc_bert whisper xglm
    """.split()  # noqa: SIM905
)
# In these, left padding changes the results whatever the position ids are.
NEED_RIGHT_PADDING = frozenset(
    """
    bart bigbird_pegasus blenderbot blenderbot_small llama4 marian mbart mvp pegasus plbart recurrent_gemma rwkv trocr
    xlm xlstm
    """.split()  # noqa: SIM905
)
