"""Where the LMI image is in each region."""

from carpool.errors import SetupError, unknown

LMI_TAG = "0.36.0-lmi27.0.0-cu130"
# CUDA 13 needs driver 580, which the default machine images lack.
ENDPOINT_AMI = "al2023-ami-sagemaker-inference-gpu-4-1"
TRANSFORM_AMI = "al2-ami-sagemaker-batch-gpu-580"

_MAIN_REGIONS = (
    "us-east-1",
    "us-east-2",
    "us-west-1",
    "us-west-2",
    "ca-central-1",
    "sa-east-1",
    "eu-west-1",
    "eu-west-2",
    "eu-west-3",
    "eu-central-1",
    "eu-north-1",
    "ap-south-1",
    "ap-northeast-1",
    "ap-northeast-2",
    "ap-southeast-1",
    "ap-southeast-2",
)
REGISTRIES = dict.fromkeys(_MAIN_REGIONS, "763104351884") | {
    "af-south-1": "626614931356",
    "ap-east-1": "871362719292",
    "ap-east-2": "975050140332",
    "ap-northeast-3": "364406365360",
    "ap-south-2": "772153158452",
    "ap-southeast-3": "907027046896",
    "ap-southeast-4": "457447274322",
    "ap-southeast-5": "550225433462",
    "ap-southeast-6": "633930458069",
    "ap-southeast-7": "590183813437",
    "ca-west-1": "204538143572",
    "cn-north-1": "727897471807",
    "cn-northwest-1": "727897471807",
    "eu-central-2": "380420809688",
    "eu-south-1": "692866216735",
    "eu-south-2": "503227376785",
    "il-central-1": "780543022126",
    "me-central-1": "914824155844",
    "me-south-1": "217643126080",
    "mx-central-1": "637423239942",
    "us-gov-east-1": "446045086412",
    "us-gov-west-1": "442386744353",
}


def image_uri(region: str, image: str | None = None) -> str:
    """`image` is a whole URI, or another tag of the LMI image."""
    if image and "/" in image:
        return image
    if region not in REGISTRIES:
        raise SetupError(f"{unknown('region', region, REGISTRIES)} (or give --image a whole URI)")
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    return f"{REGISTRIES[region]}.dkr.ecr.{region}.{domain}/djl-inference:{image or LMI_TAG}"
