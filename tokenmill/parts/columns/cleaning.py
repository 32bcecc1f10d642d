"""What the cleaning rules look at. No setting is in a key, so a moved threshold reads nothing again."""

from dataclasses import dataclass

import numpy as np

from tokenmill.cleaning.language import LANGUAGE, languages_of
from tokenmill.cleaning.minhash import SIGNATURE, signatures_of
from tokenmill.cleaning.quality import SIGNALS
from tokenmill.parts.columns.column import Column
from tokenmill.sources.documents import Documents


@dataclass(frozen=True)
class SignalsColumn(Column):
    name = "signals"
    dtype = SIGNALS

    def values(self, documents: Documents) -> np.ndarray:
        from tokenmill.cleaning.signals import signals_of

        return signals_of(documents.texts)


@dataclass(frozen=True)
class LanguageColumn(Column):
    name = "language"
    dtype = np.dtype(LANGUAGE)
    libraries = ("pycld2",)

    def values(self, documents: Documents) -> np.ndarray:
        return languages_of(documents.texts)


@dataclass(frozen=True)
class SignatureColumn(Column):
    name = "signature"
    dtype = SIGNATURE

    def values(self, documents: Documents) -> np.ndarray:
        return signatures_of(documents.texts)
