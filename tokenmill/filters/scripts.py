"""Characters that do not cut words as others do."""

APOSTROPHES = "'’‘ʼ`´"
#: Thai and Lao, Myanmar, and Khmer: alphabets that put no space between words.
UNSPACED_ALPHABETS = ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF))
#: Those; kana and Bopomofo; Han and Yi.
UNSPACED = (
    *UNSPACED_ALPHABETS,
    *((0x3005, 0x3007), (0x3041, 0x312F), (0x31A0, 0x31FF), (0x3400, 0xA48F)),
    *((0xF900, 0xFAFF), (0xFF66, 0xFF9F), (0x20000, 0x3FFFF)),
)
