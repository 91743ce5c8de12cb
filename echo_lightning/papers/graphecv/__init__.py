"""GraphECV: masks from few tracings, and EF from the masks.

El Rai et al., Electronics 2022.
"""

from echo_lightning.papers.graphecv.module import GraphECV

__all__ = ["GraphECV"]
