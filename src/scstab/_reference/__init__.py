"""Recover the recipe of a reference clustering, and check it against the labels.

``recover.py`` makes one pass for each record of the labels:

1. ``list_candidates`` pairs the record with each stored graph.
2. ``diagnose_candidate`` tests a candidate against reruns of its recipe.
3. ``select_candidate`` takes an exact replay, the best stored graph, or a fitted recipe.
4. ``format_selection_warning`` returns the warning, which is empty if the record is confirmed.

``thresholds.py`` has the tuned constants, and ``records.py`` the defaults of each tool.
"""
