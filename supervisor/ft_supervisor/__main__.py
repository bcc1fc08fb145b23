from ft_supervisor.launcher import main

main()
