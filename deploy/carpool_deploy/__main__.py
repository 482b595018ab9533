from carpool_deploy.cli import main

main()
