"""Fine-tuning pretrained models, and one large network from scratch, beside tuned AdamW."""
