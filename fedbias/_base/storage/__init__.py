"""Files: their format, writing them safely, and keeping a job's checkpoint in one."""
