"""Recover the graph and the clustering behind a reference, and check them against its labels.

``steps.py`` finds the columns that the labels name. For each clustering, ``recover.py`` then makes
one pass for each record:

1. ``list_candidates`` pairs the record with each stored graph.
2. ``diagnose_candidate`` tests a candidate against reruns of its recipe.
3. ``select_candidate`` takes an exact replay, the best stored graph, or a fitted recipe.
4. ``format_selection_warning`` returns the warning, which is empty if the record is confirmed.

``thresholds.py`` has the tuned constants, and ``records.py`` the defaults of each tool.
``standard.py`` is for labels that no clustering explains.
"""
