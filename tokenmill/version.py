VERSION = "0.2.0"

#: Raise it in a release that gives any recipe other bytes. It is in every cache key and fingerprint.
BYTES_VERSION = 2
