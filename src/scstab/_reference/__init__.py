"""Recover the graph and the clustering behind a reference, and check them against its labels.

``steps`` finds the columns that the labels name. For each clustering, ``recover`` pairs what its
tool recorded (``records``) with each stored graph (``graphs``), and tests those ``candidates``
against their reruns (``statistics``). ``selection`` takes an exact replay, the best stored graph,
or the graph that ``search`` fits. The thresholds were tuned on ``benchmarks/recipe_recovery.py``.
"""
