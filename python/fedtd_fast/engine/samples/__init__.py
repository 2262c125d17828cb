"""Images and tables: local training, personalisation and scoring."""
