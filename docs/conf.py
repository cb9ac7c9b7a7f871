"""The Sphinx configuration of the manual and the API reference."""

import inspect
import os
from collections import Counter
from importlib import import_module

from pygments.lexers.special import TextLexer
from sphinx.highlighting import lexers

import stopwatch_es

os.environ.setdefault("KERAS_BACKEND", "torch")

project = "stopwatch_es"
release = stopwatch_es.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
default_role = "code"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = True
python_maximum_signature_line_length = 100
lexers["csv"] = TextLexer()

# A public class names its public import path as its module. autodoc finds the docstrings of attributes
# only in the source of that module, so give each class the module that defines its methods.
for package_name in ("stopwatch_es", "stopwatch_es.adapt", "stopwatch_es.adapters.torch"):
    package = import_module(package_name)
    for cls in filter(inspect.isclass, (getattr(package, name) for name in package.__all__)):
        modules = Counter(member.__module__ for member in vars(cls).values() if inspect.isfunction(member))
        if modules and (module_name := modules.most_common(1)[0][0]).startswith("stopwatch_es"):
            cls.__module__ = module_name
