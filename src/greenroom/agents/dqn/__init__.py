"""DQN (Mnih et al. 2015) and the extensions that make up Rainbow (Hessel et al. 2018)."""
