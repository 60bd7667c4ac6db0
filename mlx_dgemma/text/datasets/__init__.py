"""Rows of a data set, which `finetune` trains on and `eval` scores against."""
