"""The pipeline that a batch passes through, from Keras's train function to the new weights."""
