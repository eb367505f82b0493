"""Gives a folder with a language model's config.json random weights."""

import sys

from transformers import AutoConfig, AutoModelForCausalLM

if __name__ == "__main__":
    folder = sys.argv[1]
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
