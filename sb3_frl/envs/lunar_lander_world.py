"""The lander's bodies, and the rows of the state that hold them. Units are metres, kilograms and seconds.

A body is six rows: the x and y of its centre of mass, its angle, and the rates of these three.
"""

DT = 1 / 50
WIDTH, HEIGHT = 20.0, 40 / 3
#: The ground is a chain of straight edges between this many evenly spaced vertices.
N_VERTICES, EDGE_WIDTH = 11, 2.0

#: The hull's outline, anticlockwise, in thirtieths of a metre from the hinge that both legs turn on.
HULL_OUTLINE = ((-14, 17), (-17, 0), (-17, -10), (17, -10), (17, 0), (14, 17))
#: The hull's centre of mass is this far above the hinge.
HULL_CENTRE = 0.10130719
HULL_MASS, HULL_INERTIA = 4.8166667, 0.78388066

#: A leg is a box of these half sizes. In its frame the hinge is at (side x HINGE_X, HINGE_Y), with side = -1 or 1.
LEG_X, LEG_Y, HINGE_X, HINGE_Y = 2 / 30, 8 / 30, 20 / 30, 18 / 30
LEG_MASS = 4 * LEG_X * LEG_Y
LEG_INERTIA = LEG_MASS * (LEG_X**2 + LEG_Y**2) / 3
#: A joint's angle is the leg's, minus the hull's, minus side x LEG_TILT. Its limits are -side x these two.
LEG_TILT, INNER_LIMIT, OUTER_LIMIT = 0.05, 0.4, 0.9
MOTOR_SPEED, MOTOR_TORQUE = 0.3, 40.0
FRICTION = (0.1 * 0.2) ** 0.5

#: Shapes touch when they are closer than SKIN. Errors within the slops are left alone.
SKIN, LINEAR_SLOP, ANGULAR_SLOP = 0.02, 0.005, 0.034906585
#: The gap of shapes that do not touch.
FAR = 1e3
#: Box2D's continuous collisions stop a moving shape at this gap, give or take the tolerance.
IMPACT_GAP, IMPACT_TOLERANCE = SKIN - 3 * LINEAR_SLOP, LINEAR_SLOP / 4

# A contact point starts with its gap, a number for the features that touch, and its place in the leg's frame (2).
#: The plane that it must not cross: the normal (2), and the normal's product with the plane's points.
PLANE = 4
#: The impulses of the last step, along the normal and the tangent.
PUSH = 7
#: Scratch: the lever arms (2) and the effective masses (2), along the normal and the tangent.
LEVERS = 9
CONTACT_ROWS = 13

# A leg starts with its body.
#: The impulses of the last step: the hinge's (2), the limit's and the motor's.
JOINT = 6
#: 1 at the joint's lower limit, -1 at its upper, and else 0.
LIMIT = 10
#: What the observation says of the leg, then whether it touches the nearest even and the nearest odd edge.
GROUNDED = 11
#: Its gaps to those two edges.
GAPS = 14
#: Scratch for the velocity solver: the leg's velocity after the last sweep (3), and the joint's coefficients (10).
SWEPT, BLOCK = 16, 19
#: Two contact points, the deeper one first.
CONTACTS = 29
LEG_ROWS = CONTACTS + 2 * CONTACT_ROWS

# The state.
HULL, FIRST_LEG = 0, 6
SECOND_LEG = FIRST_LEG + LEG_ROWS
BODIES = (HULL, FIRST_LEG, SECOND_LEG)
#: The hull's gap, the steps since a body last moved, the reward's potential, and the clocks of wind and turbulence.
HULL_GAP, STILL_STEPS, SHAPING, GUSTS = range(SECOND_LEG + LEG_ROWS, SECOND_LEG + LEG_ROWS + 4)
#: The heights of the ground's vertices.
TERRAIN = GUSTS + 2
#: Scratch: the two contact points of an impact.
IMPACT = TERRAIN + N_VERTICES
N_ROWS = IMPACT + 2 * CONTACT_ROWS
