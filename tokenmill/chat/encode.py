"""Rendered conversations into ids and a mask. A token is trained when any of its text is."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise

import numpy as np

from tokenmill.chat.render import Rendered
from tokenmill.tokenizer.encoder import CheckedTokenizer, EncodedBatch, encoder_for
from tokenmill.tokenizer.reference import Encoded
from tokenmill.tokenizer.resolve import Tokenizer
from tokenmill.tokenizer.specials import alias_encoder, specials_of, token_bytes_of
from tokenmill.tokenizer.utf8 import binary_array


def _special_places(encoded: Encoded, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Return where the special tokens are, and each document's first among them."""
    places = np.flatnonzero(token_bytes_of(tokenizer).is_special.take(encoded.tokens))
    return places, np.searchsorted(places, encoded.offsets)


def _with_spelled_as_text(
    rendered: Sequence[Rendered], encoded: Encoded, tokenizer: Tokenizer
) -> tuple[Encoded, dict[int, str]]:
    """Encode again the documents whose users' text spells a special token, and return their aliased texts too.

    And the aliased texts of the documents that were encoded again. A normaliser too may spell a special token.
    """
    found = np.diff(_special_places(encoded, tokenizer)[1]).tolist()
    aliased = {
        index: specials_of(tokenizer).aliased(each.text, each.spelled)
        for index, each in enumerate(rendered)
        if each.specials is not None and (each.spelled or found[index] > each.specials)
    }
    if not aliased:
        return encoded, aliased
    documents, again = (
        np.split(encoded.tokens, encoded.offsets[1:-1]),
        alias_encoder(tokenizer).encode([*aliased.values()]),
    )
    for order, index in enumerate(aliased):
        documents[index] = again.document(order)
    return Encoded.of(documents, tokenizer.dtype), aliased


def _in_bytes(each: Rendered) -> Sequence[int]:
    if each.text.isascii():
        return each.edges
    return list(accumulate(len(each.text[start:end].encode()) for start, end in pairwise([0, *each.edges])))


def _lead_ins(
    each: Rendered, text: str, special_bytes: np.ndarray, start: int, tokenizer: Tokenizer
) -> list[tuple[int, str]]:
    """Return, for each edge, the text up to it from the last special token, and where that token's bytes start."""
    written = [] if each.specials is None else specials_of(tokenizer).pattern.finditer(each.text)
    known = [(0, start)]
    places = [found.start() for found in written if found.start() not in each.spelled]
    if len(places) == len(special_bytes):
        known += zip(places, special_bytes.tolist(), strict=True)
    nearest = [known[max(bisect_right(known, (edge, -1)) - 1, 0)] for edge in each.edges]
    return [(at, text[place:edge]) for (place, at), edge in zip(nearest, each.edges, strict=True)]


def _measured(
    lead_ins: list[tuple[int, str]], encode: Callable[[list[str]], Encoded], tokenizer: Tokenizer
) -> list[int]:
    """Return where the lead-ins end, once the tokenizer has normalised them."""
    texts = list(dict.fromkeys(text for _, text in lead_ins))
    encoded = encode(texts)
    sizes = dict(
        zip(texts, np.diff(token_bytes_of(tokenizer).starts(encoded.tokens)[encoded.offsets]).tolist(), strict=True)
    )
    return [at + sizes[text] for at, text in lead_ins]


def _token_edges(
    rendered: Sequence[Rendered],
    texts: list[bytes],
    encoded: Encoded,
    aliased: dict[int, str],
    encoder: CheckedTokenizer,
    tokenizer: Tokenizer,
) -> np.ndarray:
    """Find the edges of every trained stretch, among all the batch's tokens."""
    starts = token_bytes_of(tokenizer).starts(encoded.tokens)
    bounds = starts[encoded.offsets].tolist()
    counts = [len(each.edges) for each in rendered]
    firsts = [0, *accumulate(counts)]
    edges = np.fromiter(chain.from_iterable(map(_in_bytes, rendered)), np.int64) + np.repeat(bounds[:-1], counts)
    if changed := token_bytes_of(tokenizer).respelled(encoded.tokens, bounds, texts):
        places, first = _special_places(encoded, tokenizer)
        for group in ([n for n in changed if n not in aliased], [n for n in changed if n in aliased]):
            if group:
                lead_ins = [
                    each
                    for n in group
                    for each in _lead_ins(
                        rendered[n],
                        aliased.get(n, rendered[n].text),
                        starts[places[first[n] : first[n + 1]]],
                        bounds[n],
                        tokenizer,
                    )
                ]
                encode = alias_encoder(tokenizer).encode if group[0] in aliased else encoder.by_reference
                edges[[at for n in group for at in range(firsts[n], firsts[n + 1])]] = _measured(
                    lead_ins, encode, tokenizer
                )
    edges = np.minimum(edges, np.repeat(bounds[1:], counts))
    edges[::2] = np.searchsorted(starts, edges[::2], "right") - 1
    edges[1::2] = np.searchsorted(starts, edges[1::2], "left")
    return edges


def encode_rendered(
    rendered: Sequence[Rendered], tokenizer: Tokenizer, accelerate: bool, spot_check: bool
) -> tuple[EncodedBatch, np.ndarray, str]:
    """Return the tokens of one source's conversations, a bool for each token, and the encoder's name."""
    is_templated = not rendered or rendered[0].specials is not None
    encoder = encoder_for(tokenizer, accelerate, is_templated)
    texts = [each.text.encode() for each in rendered]
    encoded, hashes = encoder.bare(binary_array(texts), spot_check)
    if not rendered:
        return encoder.with_ends(encoded, hashes), np.empty(0, bool), encoder.name
    encoded, aliased = _with_spelled_as_text(rendered, encoded, tokenizer)
    edges = _token_edges(rendered, texts, encoded, aliased, encoder, tokenizer)

    batch = encoder.with_ends(encoded, hashes)
    ends = np.cumsum(batch.lengths, dtype=np.int64)
    added_bos = (tokenizer.bos is not None) & ~encoder.own_ends(encoded)[0]
    edges += np.repeat(ends - batch.lengths + added_bos - encoded.offsets[:-1], [len(each.edges) for each in rendered])
    runs = np.diff(np.maximum.accumulate(edges), prepend=0, append=len(batch.tokens))
    mask = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
    if not is_templated:
        mask[ends - 1] = True
    return batch, mask, encoder.name
