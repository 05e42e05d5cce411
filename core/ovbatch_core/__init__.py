"""What every part of ovbatch shares: requests, results, jobs, their database and their files."""
