"""Pure maths: tensors in, one value per sample out. B is batch, T time, A actions, M atoms or quantiles."""
