title: "The defaults on other environments"
env: [Acrobot-v1, Pendulum-v1]
seeds: 1
curve_points: 20
set: {n_rounds: 60}
