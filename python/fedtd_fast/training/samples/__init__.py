"""The trainers of models on images and tables."""
