"""`chairlift check`: easy tasks with known answers, tried on a real model."""
