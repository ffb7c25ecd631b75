"""A running job, whose stderr reads as a terminal shows it."""

import subprocess


class Job(subprocess.Popen):
    def communicate(self, *arguments, **options):
        """mpirun ends its own notices with a NUL, which then starts whichever line comes next."""
        stdout, stderr = super().communicate(*arguments, **options)
        return stdout, stderr and stderr.replace("\0", "")
