"""Readers end in one `RawTable`; what its columns mean is decided once, in `table.py`."""
