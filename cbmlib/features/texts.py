"""Frozen networks that read texts.

A name may come from a saved model, so no code of an encoder's own is ever run.
"""

import math
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import nn

from cbmlib.data import Texts
from cbmlib.device import mixed_precision
from cbmlib.errors import CbmlibError
from cbmlib.features.encoder import CPU, Encoder

BATCH = 32
OLD_MAX_TOKENS = 512  # at which models of format version 4 cut a text
SENTENCE = "The Soup was lovely, but we waited 40 minutes!"


class TextEncoder(Encoder):
    """Reads texts in batches. A subclass says how a batch becomes vectors."""

    tokenizer: Any

    @abstractmethod
    def vectors(self, texts: list[str], device: torch.device) -> np.ndarray:
        """Return one vector for each text of a batch."""

    def fixed_features(self) -> np.ndarray:
        """Read a sentence, and words that the encoder knows, in short texts and a long one."""
        words = [word for word in self.tokenizer.get_vocab() if word.isascii() and word.isalpha()]
        words.sort(key=lambda word: (zlib.crc32(word.encode()), word))  # a shuffle that lasts
        long_text = " ".join(islice(cycle(words), 600))  # it shows where texts are cut
        texts = [SENTENCE, " ".join(words[:8]), " ".join(words[8:32]), long_text]
        with _explaining_failures(self.backbone.source()):  # such as a model of speech
            return np.concatenate([self.vectors([text], CPU) for text in texts])

    def identity(self) -> list[Any]:
        # No vector depends on a pooler, and a checkpoint without one gets it filled at random.
        tensors = self.network.state_dict()
        weights = [tensor for name, tensor in tensors.items() if "pooler." not in name]
        vocabulary = repr(sorted(self.tokenizer.get_vocab().items()))
        return [*weights, vocabulary, metadata.version("transformers")]

    def features(self, x: Texts, on_rows: Callable[[int], object]) -> np.ndarray:
        self.network.to(self.device)
        order = np.argsort([len(text) for text in x.items], stable=True)  # so that little is padded
        outputs = []
        for batch in np.array_split(x.items[order], math.ceil(len(x) / BATCH)):
            with torch.inference_mode(), mixed_precision(self.device, self.in_bfloat16):
                outputs.append(self.vectors(list(batch), self.device))
            on_rows(len(batch))
        return np.concatenate(outputs)[order.argsort()]


class SentenceEncoder(TextEncoder):
    """Cuts, pools and normalises a text as the encoder's own configuration says.

    A plain encoder has none, and sentence-transformers then takes the mean of its tokens.
    """

    def load(self) -> Any:
        source = self.backbone.source()
        with _explaining_failures(source):
            from sentence_transformers import SentenceTransformer

            network = SentenceTransformer(
                source,
                device="cpu",
                trust_remote_code=False,
                local_files_only=self.backbone.folder is not None,  # or its path goes to the hub
                model_kwargs={"dtype": torch.float32},
            )
        self.tokenizer = getattr(network, "tokenizer", None)
        special_tokens = getattr(self.tokenizer, "all_special_tokens", [])
        if self.tokenizer is None or set(self.tokenizer.get_vocab()) <= set(special_tokens):
            raise CbmlibError(
                f"{source} has no vocabulary, so it cannot read texts. Name a text encoder as the "
                "backbone, or save its tokenizer in its folder."
            )
        if getattr(self.tokenizer, "pad_token", "") is None:  # as in GPT-2
            self.tokenizer.pad_token = self.tokenizer.eos_token
        for positions in _position_counts(network):  # a tokenizer's own limit may be missing
            network.max_seq_length = min(network.max_seq_length or positions, positions)
        return network.eval()

    def vectors(self, texts: list[str], device: torch.device) -> np.ndarray:
        # Given a bare string, the library opens one that looks like an image's path or address.
        inputs = [{"text": text} for text in texts]
        vectors = self.network.encode(
            inputs,
            batch_size=BATCH,
            device=str(device),
            show_progress_bar=False,
            convert_to_tensor=True,
        )
        return vectors.float().cpu().numpy()

    def identity(self) -> list[Any]:
        configuration = repr(self.network), self.network.max_seq_length, self.network.prompts
        return [*super().identity(), configuration, metadata.version("sentence-transformers")]


class MeanOfTokens(TextEncoder):
    """Reads texts for models of format version 4, which ignored their encoder's configuration."""

    def load(self) -> Any:
        source = self.backbone.source()
        with _explaining_failures(source):
            from transformers import AutoModel, AutoTokenizer

            self.tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            network = AutoModel.from_pretrained(
                source, trust_remote_code=False, dtype=torch.float32
            )
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        return (network.get_encoder() if network.config.is_encoder_decoder else network).eval()

    def vectors(self, texts: list[str], device: torch.device) -> np.ndarray:
        longest = min(self.tokenizer.model_max_length, OLD_MAX_TOKENS)
        tokens = self.tokenizer(
            texts, return_tensors="pt", padding=True, truncation=True, max_length=longest
        ).to(device)
        token_vectors = self.network(**tokens)[0].float()
        is_real = tokens["attention_mask"][..., None]
        return ((token_vectors * is_real).sum(1) / is_real.sum(1).clamp(min=1)).cpu().numpy()

    def fixed_features(self) -> np.ndarray:
        """Read only the sentence: these models could read short texts where a long one failed."""
        return self.vectors([SENTENCE], CPU)


def _position_counts(network: nn.Module) -> Iterator[int]:
    """Yield how many tokens each table of a text's positions has room for.

    Such a table is a transformer's learned position embedding, and a longer text would index past
    its end. In a table with a padding index, the first token's position comes after that index.
    """
    for name, table in network.named_modules():
        is_for_text = "position_embedding" in name and "vision" not in name
        if is_for_text and isinstance(table, nn.Embedding):
            first = 0 if table.padding_idx is None else table.padding_idx + 1  # 2 in RoBERTa
            yield table.num_embeddings - first


@contextmanager
def _explaining_failures(source: str) -> Iterator[None]:
    """Turn any failure to load or run the text encoder at `source` into an error with a fix.

    `source` is a folder, or a name on Hugging Face's hub.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise CbmlibError(
            f"Reading text needs the package {error.name}. Install cbmlib's extra `text`."
        ) from error
    except Exception as error:  # the hub's client has many ways to fail
        if "trust_remote_code" in str(error):
            raise CbmlibError(
                f"The text encoder {source} brings its own code, which cbmlib never runs. Name "
                "another as the backbone."
            ) from error
        raise CbmlibError(
            f"Cannot get the text encoder {source} ({type(error).__name__}). Check that it reads "
            "texts, and check its name and the network. A folder that holds it can be named as "
            "the backbone, or given to a saved model as --weights."
        ) from error
