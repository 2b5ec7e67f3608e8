"""Variables, their numeric encoding, their moments and the train/test split."""
