"""Write a first recipe from a look at the inputs."""
