"""Sphinx settings."""

import scstab

project = "scstab"
author = "The scstab developers"
copyright = f"2027, {author}"
release = scstab.__version__

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "**/.ipynb_checkpoints"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # the notebooks keep their outputs, and .ci/run executes them

autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_rtype = False
napoleon_use_param = False
napoleon_custom_sections = ["Returns"]  # prose and lists of slots, not types

html_theme = "furo"
html_title = "scstab"
