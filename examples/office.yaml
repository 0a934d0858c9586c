# A small floor plan in the format of ROS's map_saver.
image: office.png
resolution: 0.1
origin: [0.0, 0.0, 0.0]
