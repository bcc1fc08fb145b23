#!/bin/sh
# A health command that fails once EC2 has announced that it will take this Spot Instance back.
#   ft_launcher --nnodes 2:4 ... --ft-health-command examples/ec2_spot_notice.sh train.py
service=${AWS_EC2_METADATA_SERVICE_ENDPOINT:-http://169.254.169.254}

ask() {
    path=$1
    shift
    curl --silent --show-error --noproxy '*' --max-time 2 "$@" "${service%/}/latest/$path"
}

# Exit code 3 means "unknown". A service that does not answer is no reason to give the node up.
token=$(ask api/token --fail --request PUT --header 'X-aws-ec2-metadata-token-ttl-seconds: 60') || exit 3
status=$(ask meta-data/spot/instance-action --header "X-aws-ec2-metadata-token: $token" \
    --output /dev/null --write-out '%{http_code}') || exit 3
case $status in
    404) exit 0 ;;
    200) echo "EC2 is about to interrupt this instance"; exit 1 ;;
    *) echo "the metadata service answered $status"; exit 3 ;;
esac
