"""`czero run`, and the `deepspeed` package and launcher that its command gets."""
