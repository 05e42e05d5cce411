"""What every part of ovbatch shares: requests, results, intake, the job store and stored files."""
