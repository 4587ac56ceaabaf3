"""What the tests share: the machine, case records and a child process."""
