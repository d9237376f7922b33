#!/usr/bin/env python3
"""Refuse a study before its first job. devicebench passes each device's resources as JSON on the standard input."""

import json
import sys

from options import Refusal, submit_command

if __name__ == "__main__":
    for name, job in json.load(sys.stdin).items():
        try:
            submit_command(job)
        except Refusal as refusal:
            sys.exit(f"error: {name}: {refusal}")
