"""Access to an AWS account, for everything that calls one."""
