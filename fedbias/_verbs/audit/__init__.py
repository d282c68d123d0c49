"""`fedbias.audit`: how far a real model is from the pooled fit."""
