"""One trainer for every task. Read `step.py`, then `loop.py`; `runner.py` offers them to a sweep."""
