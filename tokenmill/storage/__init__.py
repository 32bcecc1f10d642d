"""Files through fsspec: the part cache, packing, publishing and exports."""
