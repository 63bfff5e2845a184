"""IMPALA (Espeholt et al. 2018): an actor-critic that corrects for the lag of its actors."""
