"""SageMaker, through boto3: endpoints, their scaling and logs, and transform jobs."""
