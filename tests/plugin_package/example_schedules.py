def compute_quadratic_factor(progress):
    return (1 - progress) ** 2
