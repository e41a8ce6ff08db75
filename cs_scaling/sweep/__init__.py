"""Grid file → plan → workers → store. A sweep knows its cells only through `cs_scaling.runner`."""
