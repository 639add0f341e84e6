"""Sharding rules, as data: that of `mm` is `describe(op, "m k, k n -> m n")`. Importing the package registers all."""

from autopar.rules import attention as attention
from autopar.rules import cache as cache
from autopar.rules import convolutions as convolutions
from autopar.rules import cross_entropy as cross_entropy
from autopar.rules import experts as experts
from autopar.rules import factories as factories
from autopar.rules import head as head
from autopar.rules import images as images
from autopar.rules import indexing as indexing
from autopar.rules import linalg as linalg
from autopar.rules import losses as losses
from autopar.rules import matmuls as matmuls
from autopar.rules import normalisations as normalisations
from autopar.rules import pointwise as pointwise
from autopar.rules import random as random
from autopar.rules import reductions as reductions
from autopar.rules import sections as sections
from autopar.rules import views as views
from autopar.rules.custom import register_rule
from autopar.rules.registry import rules_of

__all__ = ["register_rule", "rules_of"]
