from ._audited import Audited as Audited
from ._queries import answer as answer
from ._scaffold import Scaffold as Scaffold, scaffold_mod as scaffold_mod
