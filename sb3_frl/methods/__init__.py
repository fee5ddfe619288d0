"""The two methods: how to build a group's learner, and the program that a site runs. They know no transport."""
