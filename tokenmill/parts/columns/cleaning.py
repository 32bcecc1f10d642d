"""What the cleaning rules look at. No setting is in a key, so a moved threshold reads nothing again."""

from dataclasses import dataclass

import numpy as np

from tokenmill.cleaning.language import LANGUAGE, language_key, languages_of
from tokenmill.cleaning.minhash import MINHASH_VERSION, SIGNATURE, signatures_of
from tokenmill.cleaning.quality import SIGNALS, SIGNALS_VERSION
from tokenmill.sources.documents import Documents
from tokenmill.sources.rows import Reading


class _OfText:
    def reading(self, reading: Reading) -> Reading:
        return reading


@dataclass(frozen=True)
class SignalsColumn(_OfText):
    name = "signals"
    dtype = SIGNALS
    key = f"signals {SIGNALS_VERSION}"

    def values(self, documents: Documents) -> np.ndarray:
        from tokenmill.cleaning.signals import signals_of

        return signals_of(documents.texts)


@dataclass(frozen=True)
class LanguageColumn(_OfText):
    name = "language"
    dtype = np.dtype(LANGUAGE)

    @property
    def key(self) -> str:
        return f"language {language_key()}"

    def values(self, documents: Documents) -> np.ndarray:
        return languages_of(documents.texts)


@dataclass(frozen=True)
class SignatureColumn(_OfText):
    name = "signature"
    dtype = SIGNATURE
    key = f"minhash {MINHASH_VERSION}"

    def values(self, documents: Documents) -> np.ndarray:
        return signatures_of(documents.texts)
