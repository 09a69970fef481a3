from hbmtop.predictor import Load, Setup, find_accelerator, find_model, predict

LLAMA = {
    "model_type": "llama",
    "torch_dtype": "float16",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}


def setup(model="llama-2-70b", accelerator="h100", precision="fp16", **settings):
    model = find_model(model) if isinstance(model, str) else model
    accelerator = find_accelerator(accelerator) if isinstance(accelerator, str) else accelerator
    return Setup(model, accelerator, precision, **settings)


def expected(one, *load):
    return predict(one, Load(*load)).expected_tokens_per_s
