"""Choice models and assortment optimization."""
