"""Models and scores for the three case studies of Kraus, Feuerriegel and Oztekin."""
