"""Tiny untrained encoders, saved as their own libraries save them."""

import json
import string

import timm
import torch

WORDS = ["the", "soup", "tea", "was", "lovely", "awful", "and", "cheap", "dear"]
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "initializer_range": 0.2,
}


def bert(folder, seed=0, words=WORDS):
    import transformers

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    torch.manual_seed(seed)
    config = transformers.BertConfig(vocab_size=len(vocabulary), **SIZES)
    transformers.BertModel(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    return folder


def with_sentence_configuration(folder, pooling="cls", tokens=6):
    """Add the files by which an encoder asks for its pooling, a longest text and normalising."""
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(modules)
        ],
        "sentence_bert_config.json": {"max_seq_length": tokens},
        "1_Pooling/config.json": {
            "word_embedding_dimension": 32,
            "pooling_mode_cls_token": pooling == "cls",
            "pooling_mode_mean_tokens": pooling == "mean",
        },
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def letters_tokenizer(folder, vocabulary):
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(vocabulary)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")


def roberta(folder):
    """Like roberta-base, it is saved without a pooler."""
    import transformers

    vocabulary = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *string.ascii_letters]
    config = transformers.RobertaConfig(
        vocab_size=len(vocabulary), max_position_embeddings=66, **SIZES
    )
    transformers.RobertaForMaskedLM(config).save_pretrained(folder)
    letters_tokenizer(folder, vocabulary)
    return folder


def clip(folder):
    import transformers

    characters = string.ascii_lowercase + string.digits + string.punctuation
    vocabulary = ["<|startoftext|>", "<|endoftext|>", *characters]
    vocabulary += [f"{character}</w>" for character in characters]
    text = SIZES | {"vocab_size": len(vocabulary), "bos_token_id": 0, "eos_token_id": 1}
    vision = SIZES | {"image_size": 32, "patch_size": 8}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
    transformers.CLIPModel(config).save_pretrained(folder)
    letters_tokenizer(folder, vocabulary)
    transformers.CLIPImageProcessor(size=32, crop_size=32).save_pretrained(folder)
    return folder


def vit(folder, seed=0):
    """Like google/vit-base-patch16-224, it is saved with a classifier and without a pooler."""
    import transformers

    torch.manual_seed(seed)
    config = transformers.ViTConfig(image_size=32, patch_size=8, **SIZES)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    statistics = {"image_mean": [0.2, 0.4, 0.6], "image_std": [0.5, 0.3, 0.1]}
    transformers.ViTImageProcessor(size=32, **statistics).save_pretrained(folder)
    return folder


def timm_network(folder, seed=0, name="test_resnet"):
    torch.manual_seed(seed)
    network = timm.create_model(name)
    timm.models.save_for_hf(network, folder, safe_serialization=True)
    return folder
